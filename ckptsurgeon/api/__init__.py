"""The public calls. Each documents its arguments, opens its sources, and calls the layers below."""
