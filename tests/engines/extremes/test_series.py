import numpy as np
import pytest

from engines.core.execution import Execution
from engines.extremes.series import extract_extremes, load_series
from schemas.common.csv import CsvOptions
from schemas.common.tables import TableFile
from schemas.errors import InvalidRequestError, TooLargeError
from schemas.extremes.fit import ExtremesRequest

DAYS = np.arange("1990-01-01", "2005-01-01", dtype="datetime64[D]")


def extract_sample(values, **options):
    request = ExtremesRequest(values=values, **options)
    return extract_extremes(load_series(request), request, Execution())


def read_csv_values(body):
    return load_series(ExtremesRequest(data=TableFile(body, CsvOptions()))).values[:, 0]


def extract_annual_maxima(dates, **options):
    """Return the last date of each complete year, and the dropped years. Each value is its date as a number."""
    values = dates.astype("datetime64[D]").astype(float)
    sample = extract_sample(values, dates=dates.astype(str).tolist(), block="year", **options)
    return sample.values.astype("datetime64[D]").astype(str).tolist(), list(sample.dropped_blocks)


def test_nulls_and_missing_codes_count_as_gaps():
    sample = extract_sample([None, -999, *range(1, 11)], missing=[-999], tail="lower")
    assert (sample.values.tolist(), sample.missing_value_count) == (list(range(-1, -11, -1)), 2)


def test_block_at_min_coverage_is_kept():
    values = list(range(123))
    values[8:10] = [None] * 2
    values[17:20] = [None] * 3
    sample = extract_sample(values, block_size=10)
    assert sample.values.tolist() == [7, *range(29, 120, 10)]
    assert list(sample.dropped_blocks) == [1, 12]
    assert extract_sample(values, block_size=10, min_coverage=0).dropped_blocks == ()


def test_start_month_shifts_annual_blocks():
    assert extract_annual_maxima(DAYS, start_month=10) == (
        [f"{year}-09-30" for year in range(1991, 2005)],
        [1989, 2004],
    )


def test_absent_dates_reduce_coverage():
    absent = np.isin(DAYS, np.arange("1993-09-01", "1995-01-20", dtype="datetime64[D]"))
    assert extract_annual_maxima(DAYS[~absent])[1] == [1993, 1994]


def test_absent_dates_do_not_shift_fixed_size_blocks():
    present = np.delete(np.arange(120), [3, 20, 21, 22])
    sample = extract_sample(present.astype(float), dates=DAYS[present].astype(str).tolist(), block_size=10)
    assert (sample.values.tolist(), list(sample.dropped_blocks)) == ([9, 19, *range(39, 120, 10)], [2])


@pytest.mark.parametrize(
    "dates",
    [
        DAYS,
        DAYS[::-1],
        DAYS[np.is_busday(DAYS)],
        np.arange("1990-01", "2005-01", dtype="datetime64[M]"),
        np.arange("1990-01", "2005-01", 3, dtype="datetime64[M]"),
        np.arange("1990", "2005", dtype="datetime64[Y]"),
        np.arange("1990-01-01T00:00", "2005-01-01T00:00", 360, dtype="datetime64[m]"),
    ],
    ids=["daily", "newest first", "working days", "monthly", "quarterly", "yearly", "six-hourly"],
)
def test_complete_year_has_full_coverage_at_any_interval(dates):
    last_dates, dropped = extract_annual_maxima(dates, min_coverage=1)
    assert (len(last_dates), dropped) == (15, [])


def test_duplicate_dates_do_not_increase_coverage():
    assert extract_annual_maxima(np.concatenate([DAYS[:180], DAYS[:180], DAYS[365:]]))[1] == [1990]


@pytest.mark.parametrize("unit", ["Y", "M"])
def test_coarse_dates_reveal_incomplete_year(unit):
    days = DAYS[:-300]
    dates = days.astype(f"datetime64[{unit}]").astype(str).tolist()
    sample = extract_sample(days.astype(float), dates=dates, block="year", observations_per_period=365)
    assert (len(sample.values), list(sample.dropped_blocks), sample.events_per_period) == (14, [2004], 1)


def test_block_size_counts_values_that_share_a_date():
    sample = extract_sample(
        np.arange(24.0 * 12), dates=DAYS[:12].repeat(24).astype(str).tolist(), block_size=24
    )
    assert (sample.values.tolist(), sample.missing_value_count) == (list(range(23, 24 * 12, 24)), 0)


@pytest.mark.parametrize("seed", range(20))
def test_dated_annual_peaks_form_one_block_each(seed):
    starts = np.arange("1970-10", "2000-10", 12, dtype="datetime64[M]").astype("datetime64[D]")
    dates = starts + np.random.default_rng(seed).integers(0, 365, 30)
    sample = extract_sample(np.arange(30.0), dates=dates.astype(str).tolist(), block="year", start_month=10)
    assert (len(sample.values), sample.missing_value_count) == (30, 0)


def test_exceedances_are_strict_and_rate_excludes_gaps():
    sample = extract_sample(
        [*range(40), *[None] * 60], family="gpd", threshold=29, observations_per_period=100
    )
    assert (sample.values.tolist(), sample.events_per_period) == (list(range(30, 40)), 25)


def test_extraction_rejects_too_few_extremes():
    with pytest.raises(InvalidRequestError, match=r"3 usable blocks of 30 values \(and 1 below min_coverage"):
        extract_sample(list(range(100)), block_size=30)
    with pytest.raises(InvalidRequestError, match="4 values above the threshold, 95"):
        extract_sample(list(range(100)), family="gpd", threshold=95)


def test_extraction_rejects_too_many_blocks():
    dates = [f"2000-01-01T00:00:{second:02}" for second in range(20)] + ["9000-01-01T00:00:00"]
    with pytest.raises(TooLargeError, match="blocks between the first date and the last"):
        extract_sample(list(range(21)), dates=dates, block_size=2)


def test_single_measurement_column_is_inferred():
    assert read_csv_values(b",Year,flow\n0,1990,3.5\n1,1991,NA\n") == pytest.approx(
        [3.5, np.nan], nan_ok=True
    )
    with pytest.raises(InvalidRequestError, match=r'\?column=.*"flow", "rain"'):
        read_csv_values(b"year,flow,rain\n1990,3.5,2.1\n1991,4.5,0.3\n")


def test_total_row_is_rejected():
    with pytest.raises(InvalidRequestError, match=r"Line 22.*sum"):
        read_csv_values("\n".join(["flow", *map(str, range(1, 21)), "210"]).encode())


def test_zero_padded_month_and_day_columns_give_dates():
    rows = [f"{date.replace('-', ',')},{index % 17}.5" for index, date in enumerate(DAYS.astype(str))]
    body = "\n".join(["year,month,day,rain", *rows]).encode()
    series = load_series(ExtremesRequest(data=TableFile(body, CsvOptions())))
    assert np.array_equal(series.dates, DAYS)
