"""Reinitialise a pretrained transformer's top two layers, then restore one: python top_layers.py MODEL"""

import sys

from transformers import AutoModel

import ckptsurgeon as cs

model = AutoModel.from_pretrained(sys.argv[1])  # such as sentence-transformers/all-MiniLM-L6-v2
snapshots = cs.SnapshotManager(model)

print(cs.reinit(model, "encoder.layer.{-2..-1}", seed=0))
print(snapshots.restore(only="encoder.layer.-2"))
print(cs.diff(snapshots["init"], model))
