"""Pretrained models of the transformers library, which is an optional extra."""

from typing import Any

from patchsweep.errors import InputError, first_line, some_of


def pretrained(architecture: str, name: str, *, key: str, extra: str) -> Any:
    """Load a model. `key` is the setting that gave `name`, and `extra` the one that installs the library."""
    try:
        import transformers
    except ImportError as error:
        group = key.partition(".")[0]
        raise InputError(
            f"{group}={extra} needs an optional extra. In the clone, run: pip install '.[{extra}]'"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, loading = getattr(transformers, architecture).from_pretrained(name, output_loading_info=True)
    except Exception as error:  # The hub client's errors share no base class with its HTTP library's.
        raise InputError(
            f"Cannot get the weights of {name} ({first_line(error)[:160]}).\n"
            f"Check the connection to huggingface.co, or give a saved model's folder as {key}."
        ) from error
    # transformers would leave these random.
    if missing := len(loading["missing_keys"]):
        raise InputError(f"{key}={name} lacks {missing} of the weights of a {architecture}. Choose one of those.")
    # With a tensor that has no place, the model that is measured would not be the one that was saved.
    if unused := sorted(tensor for tensor in loading["unexpected_keys"] if "num_batches_tracked" not in tensor):
        raise InputError(f"{key}={name} holds {some_of(unused, 3)}, which a {architecture} does not have.")
    return model.float()
