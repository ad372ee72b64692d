from suite import ROWS, timing


def test(benchmark, name, label, pytestconfig, record_property):
    group, row = ROWS[name]
    benchmark.group, benchmark.name = f"{group.name}, one call", f"{row.name} [{label}]"
    with timing.placed(group), timing.opened(row.sides[label], pytestconfig.device) as run:
        if group.timed:
            for _ in range(timing.FIRST_CALLS):
                run()
            benchmark.extra_info.update(unit=group.unit, units_in_a_call=row.units)
            benchmark(run)
        else:
            benchmark.extra_info.update(figures := benchmark.pedantic(run))
            listed = "; ".join(f"{key} {value:,.1f}" for key, value in figures.items())
            record_property(f"{name}, {group.unit}", listed)
