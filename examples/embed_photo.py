"""Embed a photo with SAM, and save it beside a picture of its features' first three principal components.

python examples/embed_photo.py photo.jpg components.png
"""

import click
import numpy as np
from PIL import Image

import cuspear as cs
from cuspear.models.images import load_image


def principal_colours(features: np.ndarray) -> Image.Image:
    """Features [C, rows, columns] as an image in which like features have like colours."""
    tokens = features.reshape(len(features), -1).T
    tokens = tokens - tokens.mean(0)
    components = tokens @ np.linalg.eigh(tokens.T @ tokens).eigenvectors[:, :-4:-1]
    low, high = np.percentile(components, [1, 99], axis=0)
    colours = np.clip((components - low) / np.maximum(high - low, 1e-6), 0, 1)
    return Image.fromarray((255 * colours).astype(np.uint8).reshape(*features.shape[1:], 3))


@click.command(help=__doc__)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False))
@click.argument("picture", type=click.Path(dir_okay=False), default="components.png")
@click.option("--model", default="facebook/sam-vit-base", show_default=True, help="A folder or a hub id.")
def main(photo: str, picture: str, model: str) -> None:
    image = load_image(photo)
    sam = cs.models.SamEncoder.from_pretrained(model)
    features = cs.asnumpy(sam.embed(image))[0]
    print(f"{photo}: {image.width} x {image.height} pixels, features {features.shape}, on {sam.device}")

    # The photo fills the top left of the square that the model sees. The rest is padding.
    columns, rows = (max(round(side / max(image.size) * features.shape[1]), 1) for side in image.size)
    size = 8 * columns, 8 * rows
    both = Image.new("RGB", (2 * size[0], size[1]))
    both.paste(image.resize(size))
    both.paste(principal_colours(features[:, :rows, :columns]).resize(size), (size[0], 0))
    both.save(picture)
    print(f"saved {picture}")


if __name__ == "__main__":
    main()
