import importlib.util
import runpy
from pathlib import Path

import pytest

from qnn_llama.bundle.chips import CHIPS, chip_of_part, find_chip
from qnn_llama.errors import UsageError

NEWER = ("SM8735", "SM7750", "SM8950", "SM8975")  # than ExecuTorch's table


@pytest.mark.htp
def test_the_table_is_executorchs():
    # By path, because importing the backend's package sets up Qualcomm's SDK.
    [package, *_] = importlib.util.find_spec("executorch").submodule_search_locations
    table = runpy.run_path(Path(package, "backends/qualcomm/serialization/qc_schema.py"))["_soc_info_table"]
    theirs = [(s.name, s.value, i.htp_info.htp_arch, i.htp_info.vtcm_size_in_mb) for s, i in table.items()]
    ours = [(c.name, c.soc_model, c.hexagon, c.vtcm_mb) for c in CHIPS if c.name not in NEWER]
    assert sorted(ours) == sorted(theirs)


def test_every_name_finds_its_own_chip():
    for chip in CHIPS:
        for name in (*chip.parts, *chip.marketing_names):
            assert find_chip(name.lower()) is find_chip(name.upper()) is chip


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("8 Gen 3", "SM8650"),
        ("8gen3", "SM8650"),
        ("8s gen 3", "SM8635"),
        ("sm8650-ab", "SM8650"),
        ("8 Plus Gen 1", "SM8475"),
        ("Qualcomm® Snapdragon™ 8 Elite for Galaxy", "SM8750"),
        ("snapdragon-8-elite-gen-5", "SM8850"),
        ("SM8750P", "SM8750"),
        ("SM8750-3-AB", "SM8750"),
        ("QTI SM8650Q", "SM8650"),
        ("Snapdragon 888 5G", "SM8350"),
        ("QCS8550", "SM8550"),
        ("qcs6490", "QCM6490"),
        ("SA8295P", "SA8295"),
        ("8s Gen 4", "SM8735"),
        ("SM7750-AB", "SM7750"),
        ("X Plus", "SC8380XP"),
        ("X1E-80-100", "SC8380XP"),
        ("X2E88100", "SC8480XP"),
        ("8 Elite Gen 6", "SM8950"),
        ("Snapdragon 8 Elite Extreme Gen 6", "SM8975"),
        ("Snapdragon(R) X Elite", "SC8380XP"),
    ],
)
def test_names_as_people_write_them(text, name):
    assert find_chip(text).name == name


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("SN8650", "mean SM8650"),
        ("8 elit", "mean SM8750"),
        ("Exynos", "getprop"),
        ("", "SM8650"),
        ("SM86500", "Unknown"),
        ("Snapdragon 865", "v68 or later"),
        ("SM7325-AE", "no target"),
    ],
)
def test_an_unknown_chip_gets_advice(text, advice):
    with pytest.raises(UsageError, match=advice):
        find_chip(text)


def test_a_part_that_a_device_reports_means_one_chip():
    for chip in CHIPS:
        assert chip.parts[0] == chip.name
        assert all(part.isupper() and chip_of_part(f"{part.lower()}p") is chip for part in chip.parts)
