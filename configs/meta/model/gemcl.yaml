# GeMCL with its predictive distribution.
include: base.yaml
model: ClassIncrementalModel
cil_core: GeMCL
map: false
