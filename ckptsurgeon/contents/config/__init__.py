"""The meaning of a config's keys, and the model that the config describes."""
