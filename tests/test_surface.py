import surface


def test_what_is_public_is_as_listed():
    listed, found = surface.FILE.read_text("utf-8").splitlines(), surface.listing()
    changes = [f"- {line}" for line in listed if line not in found]
    changes += [f"+ {line}" for line in found if line not in listed]
    advice = (
        "What is public is kept for ever, so a line may only be added, or gain an optional "
        "argument. If that is all that happened, run `python tests/surface.py`."
    )
    assert not changes, "\n".join([advice, *changes])
