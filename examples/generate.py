"""Complete each PROMPT with a Llama-family model. Needs the extra `models`."""

import click

import cuspear as cs
from cuspear.models.checkpoint import Checkpoint


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option(
    "--model", "source", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id or a folder."
)
@click.option("--tokens", type=click.IntRange(0), default=32, help="The most to add to a prompt.")
@click.option("--temperature", default=0.0, help="0 takes the likeliest token.")
@click.option("--top-k", type=int)
@click.option("--top-p", type=float)
@click.option("--seed", type=int)
def main(prompts, source, tokens, seed, **sampling):
    try:
        model = cs.models.LanguageModel.from_pretrained(source)
        if model.device == "cpu":
            model.to(dtype="float32")  # NumPy would widen every weight again for every token.
        files = Checkpoint(source)
        tokenizer = files.tokenizer()
        encodings = tokenizer.encode_batch(list(prompts) or ["The history of the printing press begins"])
        ids, end = [encoding.ids for encoding in encodings], files.config.values.get("eos_token_id")
        completions = model.generate(ids, tokens, eos_token_id=end, rng=seed, **sampling)
    except (FileNotFoundError, ImportError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    print("\n\n".join(tokenizer.decode(old + new) for old, new in zip(ids, completions, strict=True)))


if __name__ == "__main__":
    main()
