import argparse
import sys

from client_app.gpu_check.checks import run
from fedloom.runtime.model_shapes import SHAPES

parser = argparse.ArgumentParser("python -m client_app.gpu_check", description=run.__doc__)
parser.add_argument("--shape", choices=SHAPES, help="default: 1b on a GPU, else tiny")
sys.exit(bool(run(parser.parse_args().shape, print)))
