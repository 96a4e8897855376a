"""Rust's v0 symbols are shown as paths."""

import pytest

from pytest_hostmem._host.rust_names import rust_name

CRATE = "Cs7eb9vllU8VT_6engine"


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (f"_RNvNt{CRATE}5cache4grow", "engine::cache::grow"),
        (f"_RNvMs5_Nt{CRATE}5modelNtB5_3BPE10merge_word", "engine::model::BPE::merge_word"),
        (f"_RINv{CRATE}4loadRShKj4_EB2_", "engine::load"),
        (f"_RNCNv{CRATE}3run0B3_", "engine::run"),
        (f"_RNv{CRATE}8___init__", "engine::__init__"),
        (f"_RNvX{CRATE}INtB2_3BoxDNtB2_4Readp4ItemhEL_TAhj4_FhEuEENtB2_4Drop4drop", "engine::Box::drop"),
        (f"_RNvX{CRATE}ShNtB2_5Parse5parse", "engine::Parse::parse"),
    ],
)
def test_a_symbol_becomes_its_path(symbol, name):
    assert rust_name(symbol) == name


@pytest.mark.parametrize("symbol", ["_R", "_Rb_tree_insert", "_RNvC6eng", "_RB_", "_RNvINv3abc"])
def test_what_cannot_be_read_stays_as_it_is(symbol):
    assert rust_name(symbol) == symbol
