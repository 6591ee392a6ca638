"""The benchmark posteriors, by group and by name. `POSTERIORS[name]()` returns a `Posterior`."""

from catalog import fields, held_out, posteriordb, regressions, slcp, sounding

GROUPS = {
    "posteriordb": posteriordb.BUILDERS,
    "fresh": fields.FRESH_BUILDERS,
    "held-out": held_out.BUILDERS,
    "development": fields.DEVELOPMENT_BUILDERS,
    "nist": regressions.BUILDERS,
    "sbibm": {"slcp": slcp.build_slcp},
    "black-box": {"sounding-5-layers": sounding.build_sounding},
}
POSTERIORS = {name: builder for group in GROUPS.values() for name, builder in group.items()}
