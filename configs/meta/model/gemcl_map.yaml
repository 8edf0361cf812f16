# GeMCL with its most probable variance.
include: gemcl.yaml
map: true
