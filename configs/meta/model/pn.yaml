# The prototypical network.
include: base.yaml
model: ClassIncrementalModel
cil_core: PrototypicalNetwork
