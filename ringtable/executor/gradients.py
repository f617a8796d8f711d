"""Which arguments of a model get gradients."""

from collections.abc import Collection, Mapping, Sequence

GradReq = str | Sequence[str] | Mapping[str, str]
_CHOICES = ("write", "add", "null")


def check_grad_req(grad_req: GradReq) -> None:
    if not isinstance(grad_req, str | list | tuple | Mapping):
        raise ValueError(f"grad_req must be a string, a list or a dict, not {grad_req!r}.")
    entries = (
        [grad_req] if isinstance(grad_req, str) else grad_req.values() if isinstance(grad_req, Mapping) else grad_req
    )
    for entry in entries:
        if entry not in _CHOICES:
            raise ValueError(f"grad_req must be one of {', '.join(_CHOICES)}, not {entry!r}.")


def resolve_grad_req(grad_req: GradReq, arguments: Sequence[str], trained: Collection[str]) -> dict[str, str]:
    """One entry for each argument. A string applies to those in `trained`, and a dict overrides "write" for them."""
    if isinstance(grad_req, str):
        return {name: grad_req if name in trained else "null" for name in arguments}
    if isinstance(grad_req, Mapping):
        refuse_unknown("grad_req", grad_req, arguments)
        return {**resolve_grad_req("write", arguments, trained), **grad_req}
    if len(grad_req) != len(arguments):
        raise ValueError(f"A grad_req list needs one entry for each of {list(arguments)}, not {len(grad_req)}.")
    return dict(zip(arguments, grad_req, strict=True))


def refuse_unknown(what: str, names: Collection[str], known: Collection[str], remedy: str = "") -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{what} names {unknown[0]!r}, but the model has only {list(known)}.{remedy}")
