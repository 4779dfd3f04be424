"""Give a mixture-of-experts model one layer of another run: python one_layer.py DIRECTORY SOURCE_DIRECTORY"""

import sys

from transformers import AutoModelForCausalLM

import ckptsurgeon as cs

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(cs.load(model, sys.argv[2], only="model.layers.1"))
print(cs.diff(sys.argv[1], model, match=True))
