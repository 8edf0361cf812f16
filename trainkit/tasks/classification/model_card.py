"""What the card of a fine-tuned classifier has beside that of any model: its way into transformers."""

from pathlib import Path

from models.classifier import Classifier
from trainkit.data.images import FULL_RANGE
from trainkit.run.model_card import MODEL, write_card
from trainkit.run.state import Run
from trainkit.tasks.imagegpt.checkpoint_format import BERT

NOT_CAUSAL = "\nimport trainkit.tasks.imagegpt_classifier  # of accelerate-vision, for an ImageGPT that is not causal\n"
IN_TRANSFORMERS = """It reads images of {side} pixels, and also loads in transformers.

```python
import numpy as np
from PIL import Image, ImageOps
from transformers import pipeline
{imports}

def read(path):
    \"\"\"As in training: 16 bits are scaled to 8, and anything transparent is laid over white.\"\"\"
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / ({white} / 255)).round().clip(0, 255).astype("uint8"))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


classify = pipeline("image-classification", "{model}")
print(classify(read("photo.jpg")))
```
"""


def write_classifier_card(run: Run, model: Classifier, folder: Path) -> None:
    config = model.network.config
    more = IN_TRANSFORMERS.format(
        side=model.preprocessing.side,
        imports=NOT_CAUSAL if config.model_type == BERT["model_type"] else "",
        white=run.record.white_level or FULL_RANGE,
        model=MODEL,
    )
    write_card(run, model, folder, more, library_name="transformers", base_model=getattr(config, "hub_origin", None))
