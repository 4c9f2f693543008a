"""These tests also run on old releases of diffusers, where surestep leaves models as they are."""

import diffusers
import pytest

import surestep


@pytest.fixture
def assert_fast():
    def assert_fast(target):
        report = surestep.report(target)
        if int(diffusers.__version__.split(".")[1]) >= 43:
            assert report.fast_calls and (report.plain_calls, report.fallbacks) == (0, [])
        else:
            assert not report.fast_calls and "is older than" in str(report)

    return assert_fast
