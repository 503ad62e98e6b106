"""Every row of the table of cases passes."""

import pytest

from cuspear.testing.checker import check_case, check_cases
from cuspear.testing.families import FAMILIES

CASES = [case for family in FAMILIES.values() for case in family.cases]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_on_the_cpu(case):
    assert check_case(case, device="cpu").problems == []


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_cases_on_the_gpu(family):
    # A family at a time, so that its kernels compile in parallel.
    reports = check_cases(FAMILIES[family].cases)
    problems = [f"{report.name}: {problem}" for report in reports for problem in report.problems]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_names_tell_rows_apart(family):
    for cases in (family.cases, [benchmark.case for benchmark in family.benchmarks]):
        assert len({case.name for case in cases}) == len(cases)
