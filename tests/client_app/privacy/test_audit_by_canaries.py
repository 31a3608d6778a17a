import runpy


def test_canaries_refute_epsilon_1_only_when_the_noise_is_cut(pytestconfig):
    # By path, because Opacus installs a package that is also called benchmarks.
    audit = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "canary_audit.py"))
    honest = audit["calibrated"](epsilon=1)
    cut = honest._replace(noise_multiplier=honest.noise_multiplier / 10)
    assert audit["lower_bound"](honest, 4000) < 1 < audit["lower_bound"](cut, 4000)
