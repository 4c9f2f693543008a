"""These tests also run on old releases of diffusers, where surestep leaves models as they are."""

import diffusers
import pytest

import surestep


@pytest.fixture
def assert_fast():
    def assert_fast(target, plain_calls=0):
        report = surestep.report(target)
        if int(diffusers.__version__.split(".")[1]) >= 36:
            assert report.fast_calls and report.plain_calls == len(report.fallbacks) == plain_calls
        else:
            assert not report.fast_calls and "is older than" in str(report)

    return assert_fast
