"""One adapter for each kind of object. A new kind is a file here and an entry in `ADAPTERS`."""

from .columns import CONTAINER
from .generators import GENERATOR
from .instances import BLUEPRINT, BUILT, PLAIN
from .loaders import LOADER, SAMPLER
from .modules import MODULE
from .object_arrays import OBJECTS
from .objects import FOREIGN, OBJECT
from .optimizers import OPTIMIZER, PARTITION
from .records import IMMUTABLES, RECORD
from .tensors import ANNOTATED, TENSOR
from .training import AVERAGE, SCALER, SCHEDULER
from .unreduced import UNREDUCED

# The first that accepts a value gets it.
ADAPTERS = (
    *(FOREIGN, UNREDUCED, OBJECTS, TENSOR, CONTAINER, MODULE, LOADER, AVERAGE, PARTITION, OPTIMIZER),
    *(SCHEDULER, SCALER, GENERATOR, SAMPLER, OBJECT, RECORD, *IMMUTABLES, PLAIN, BLUEPRINT, BUILT, ANNOTATED),
)
