"""Basis filters in torch: their kinds, the layer that has them, and converting a model."""

from slimcast_server.training.bases.conversion import Parts, Plan, convert
from slimcast_server.training.bases.kinds import Bases
from slimcast_server.training.bases.layer import BasisConv2d, basis_layers, dense_copy, make_dense

__all__ = [
    "Bases",
    "BasisConv2d",
    "Parts",
    "Plan",
    "basis_layers",
    "convert",
    "dense_copy",
    "make_dense",
]
