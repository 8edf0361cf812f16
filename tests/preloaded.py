"""What the fork server does once, and every launch would otherwise repeat."""

import gc
from importlib import import_module
from pathlib import Path

from PIL import Image
from transformers import conversion_mapping

from trainkit.run.code import _read_source

ROOT = Path(__file__).parents[1]
SLOW_IMPORTS = """transformers.modeling_utils transformers.models.auto.modeling_auto transformers.image_processing_utils
transformers.models.auto.image_processing_auto transformers.models.vit.modeling_vit
transformers.models.vit.image_processing_vit torchvision.transforms.v2 timm sklearn.linear_model sklearn.cluster trimesh
transformers.models.imagegpt.modeling_imagegpt
einops._torch_specific matplotlib.backends.backend_agg trainkit.check.probe trainkit.data.accuracy"""
# Not imagegpt_classifier, which changes transformers.
TASKS = [f"trainkit.tasks.{file.parent.name}" for file in ROOT.glob("trainkit/tasks/*/__init__.py")]
TASKS.remove("trainkit.tasks.imagegpt_classifier")

for name in (*SLOW_IMPORTS.split(), *TASKS):
    import_module(name)
Image.init()
conversion_mapping.get_checkpoint_conversion_mapping("vit")  # which compiles a thousand patterns
for file in [*ROOT.glob("models/**/*.py"), *ROOT.glob("trainkit/tasks/**/*.py")]:  # for the code's fingerprint
    _read_source(file, ".".join(file.parent.relative_to(ROOT).parts))
gc.freeze()  # or a collection in each fork would walk, and so copy, all of this
