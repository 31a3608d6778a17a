"""Proves a GPU on random weights: `fedloom doctor --gpu`, or `python -m client_app.gpu_check`.

It needs no network and no package but torch, transformers and peft, so it can run on a machine
before Fedloom is installed there.
"""
