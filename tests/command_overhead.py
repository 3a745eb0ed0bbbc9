"""A fixture that removes redundant work from fairseq commands that run in the test process.

A short command spends about half of its time in Hydra, which converts the flags to a config. The config is unchanged.
"""

import copy
import functools
import gc

import pytest
from hydra._internal import config_loader_impl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

_parse_rule = OverridesParser.parse_rule
_PARSER = OverridesParser.create()


class _InPlaceOmegaConf(OmegaConf):
    @staticmethod
    def merge(accumulated_config, group_config):
        """Hydra merges each config group into a deep copy of `accumulated_config`, and then discards the original."""
        if not OmegaConf.is_config(accumulated_config):
            return OmegaConf.merge(accumulated_config, group_config)
        accumulated_config.merge_with(group_config)
        return accumulated_config


@functools.cache
def _parse_rule_once(text, rule_name):
    return _parse_rule(_PARSER, text, rule_name)


def _parse_rule_cached(parser, text, rule_name):
    """fairseq passes about 300 overrides for each command, and nearly all of them repeat."""
    return copy.copy(_parse_rule_once(text, rule_name))


@pytest.fixture(scope="module", autouse=True)
def reduce_command_overhead():
    gc.freeze()  # excludes the imported modules from garbage collection
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(config_loader_impl, "OmegaConf", _InPlaceOmegaConf)
        monkeypatch.setattr(OverridesParser, "parse_rule", _parse_rule_cached)
        yield
    gc.unfreeze()
