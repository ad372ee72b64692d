import surface


def test_what_is_public_is_as_listed():
    listed, found = surface.FILE.read_text("utf-8").splitlines(), surface.listing()
    changes = [f"- {line}" for line in listed if line not in found]
    changes += [f"+ {line}" for line in found if line not in listed]
    advice = "If users' programs keep working, or gain by this, run `python tests/surface.py`."
    assert not changes, "\n".join([advice, *changes])


def test_only_the_changelog_withdraws_a_name():
    before = ["canter.a.f(x, *, old=1)", "canter.a.C: key one two", "canter.a.K.run(n)"]
    before += ["$ canter eval --best"]
    moved = ["canter.b.f(x, *, old=2, new=3)", "canter.a.f = canter.b.f", before[1], before[3]]
    moved += ["canter.a.K is a canter.a.Base", "canter.a.Base.run(n)"]
    assert surface.withdrawn(before, moved, "") == []
    cut = ["canter.a.f(x)", "canter.a.C: key one"]
    lost = ["$ canter eval --best", "canter.a.C.key two", "canter.a.K.run", "canter.a.K.run(n"]
    assert surface.withdrawn(before, cut, "") == [*lost, "canter.a.f(old"]
    assert surface.withdrawn(before, cut, "In place of `old`, use `new`.") == lost
