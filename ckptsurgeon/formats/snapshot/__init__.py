"""A stored snapshot: a JSON manifest, and packs of tensors that the snapshots of a store share.

docs/store-format.md specifies the layout. Every later release must open existing stores, so a change to the layout
needs a new `manifests.VERSION`, and code that still reads the old one.
"""
