"""Search sentences by their meaning, with all-MiniLM-L6-v2. Needs the extra `models`."""

from typing import TextIO

import click

import cuspear as cs

SENTENCES = [
    "The kitten fell asleep on the warm windowsill.",
    "Interest rates rose for the third time this year.",
    "Knead the dough and let it rise for an hour.",
    "The train to the airport leaves every ten minutes.",
    "Matrix products run fastest on tensor cores.",
    "Heavy rain is expected along the coast tonight.",
]


@click.command(help=__doc__)
@click.argument("query", default="How do I bake bread?")
@click.option("--file", type=click.File(encoding="utf-8-sig", errors="replace"), help="Search these lines.")
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="A hub id or a folder.")
@click.option("--top", type=click.IntRange(1), default=3, help="How many matches to show.")
def search(query: str, file: TextIO | None, model: str, top: int) -> None:
    sentences = [line.strip() for line in file if line.strip()] if file else SENTENCES
    if not sentences:
        raise click.UsageError("--file has no line to search")
    encoder = cs.models.TextEncoder.from_pretrained(model, dtype=cs.float16)
    vectors = cs.asnumpy(encoder.embed([query, *sentences]))
    vectors /= (vectors**2).sum(axis=1, keepdims=True) ** 0.5  # Not every checkpoint does so itself.
    cosines = vectors[1:] @ vectors[0]
    for index in cosines.argsort()[::-1][:top]:
        click.echo(f"{cosines[index]:.3f}  {sentences[index]}")


if __name__ == "__main__":
    search()
