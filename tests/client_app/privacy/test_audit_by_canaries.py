from benchmarks.gradient_audit import calibrated, lower_bound


def test_canaries_refute_epsilon_1_only_when_the_noise_is_cut():
    honest = calibrated(epsilon=1)
    assert lower_bound(honest, 4000) < 1
    assert lower_bound(honest._replace(noise_multiplier=honest.noise_multiplier / 10), 4000) > 1
