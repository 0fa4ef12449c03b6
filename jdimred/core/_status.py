"""The flags of a model, under their public names."""

from jdimred._numerics.models import FATAL as FATAL, Status as Status
