"""The inference settings in checkpoint metadata: special tokens, languages, generation defaults and pooling."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fairseq_plugin.utils.symbols import BOS, EOS, SPECIAL_SYMBOLS

BOS_SYMBOL, EOS_SYMBOL = SPECIAL_SYMBOLS[BOS], SPECIAL_SYMBOLS[EOS]
SOURCE_LANGUAGE_PLACEHOLDER, TARGET_LANGUAGE_PLACEHOLDER = "{source}", "{target}"
# fairseq's default, a constant 200 tokens, truncates long outputs and does not bound repetition on short inputs.
DEFAULT_MAX_LENGTH_OPTIONS = {"max_len_a": 3, "max_len_b": 30}
STORED_LENGTH_KEYS = "typical", "longest", "ratio"
STORED_CHAT_KEYS = "template", "variables", "symbols"


class LengthStats(NamedTuple):
    """Length statistics of a translator's training sentences, in tokens."""

    mean_source_length: int
    max_source_length: int  # the 99.9th percentile
    length_ratio: float  # target tokens per source token


# For a pretrained model, whose training corpus is unknown.
DEFAULT_LENGTH_STATS = LengthStats(mean_source_length=40, max_source_length=200, length_ratio=1.0)


class PoolingConfig(NamedTuple):
    """How token embeddings are pooled into a sentence embedding."""

    mode: str = "mean"  # "mean", "max", or "cls" for the first token
    l2_normalize: bool = False
    window_size: int = 0  # the maximum tokens per forward pass, if lower than the position limit
    truncate_dim: int | None = None  # the number of leading dimensions to retain, after normalization


class ChatTemplate(NamedTuple):
    """The prompt format of an instruction-tuned model."""

    source: str  # in Jinja, as transformers renders it
    variables: dict[str, str]  # the names of special tokens, such as "eos_token"
    symbol_by_piece: dict[str, str]  # the tokenizer's pieces that the vocabulary stores as <s>, </s> and <unk>


class PromptConfig(NamedTuple):
    """How `generate` runs a model that was imported from Hugging Face."""

    options: dict[str, Any]  # its generation settings, as fields of search.generation_options.GenerationOptions
    prefix: list[str] | None = None  # the symbols before a prompt, if they are not `source_prefix`
    stop_symbols: tuple[str, ...] = ()  # these end the output, as </s> does
    chat_template: ChatTemplate | None = None

    def to_state(self) -> dict[str, Any]:
        template = self.chat_template
        return {
            "options": self.options,
            "before": self.prefix,
            "stop": self.stop_symbols,
            "chat": template and dict(zip(STORED_CHAT_KEYS, template, strict=True)),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> PromptConfig:
        template = state["chat"] and ChatTemplate(*(state["chat"][key] for key in STORED_CHAT_KEYS))
        return cls(state["options"], state["before"], tuple(state["stop"]), template)


@dataclass
class InferenceConfig:
    """The special tokens, languages and defaults with which a model is run.

    An input is `source_prefix`, the text, then `source_suffix`; `pair_separator` separates the two texts of a pair.
    The decoder input starts with `decoder_start` and `forced_prefix`. In these lists of symbols, {source} and {target}
    are placeholders for the entries of `source_languages` and `target_languages` for the requested direction.
    """

    source_prefix: list[str] = field(default_factory=list)
    pair_separator: list[str] = field(default_factory=lambda: [EOS_SYMBOL])
    source_suffix: list[str] = field(default_factory=lambda: [EOS_SYMBOL])
    decoder_start: str = EOS_SYMBOL
    forced_prefix: list[str] = field(default_factory=list)
    suppressed_symbols: list[str] = field(default_factory=list)  # never generated
    masked_symbols: list[str] = field(default_factory=list)  # never generated, and excluded from the search's softmax
    source_languages: dict[str, list[str]] = field(default_factory=dict)
    target_languages: dict[str, list[str]] = field(default_factory=dict)
    directions: list[str] = field(default_factory=list)  # trained directions, as "fr-en", unless all were trained
    generation_defaults: dict[str, Any] = field(default_factory=dict)  # keyed by fairseq's generation flags
    length_stats: LengthStats | None = None
    pooling: PoolingConfig = PoolingConfig()
    score_scale: tuple[float, float] = 0.0, 1.0  # (mean, std): a regressor's output z denotes mean + z · std
    prompting: PromptConfig | None = None
    added_letters: str = ""  # those that an imported translator lacked, and may therefore still write as <unk>
    new_script_languages: list[str] = field(default_factory=list)  # the target languages that never generate <unk>

    @classmethod
    def from_defaults(
        cls, family: str, languages: list[str], is_classifier: bool, double_separator: bool = False
    ) -> InferenceConfig:
        """Returns the config of a model of `family` trained from scratch. `languages` is [source, target] or empty."""
        if family.endswith("translator"):
            return cls(
                source_languages={language: [] for language in languages[:1]},
                target_languages={language: [] for language in languages[1:]},
                generation_defaults={"beam": 5, **DEFAULT_MAX_LENGTH_OPTIONS},
            )
        return cls(
            source_prefix=[BOS_SYMBOL if family == "bert" or is_classifier else EOS_SYMBOL],
            pair_separator=[EOS_SYMBOL, EOS_SYMBOL] if double_separator else [EOS_SYMBOL],
        )

    def with_sentence_prediction_tokens(
        self, symbols: list[str], init_token: int | None, separator_token: int | None
    ) -> InferenceConfig:
        """Returns a copy with the special tokens of upstream fairseq's sentence_prediction task.

        `init_token` and `separator_token` are the values of that task's flags, which are indices into `symbols`.
        """
        prefix = [] if init_token is None else [symbols[init_token]]
        separator = [] if separator_token is None else [symbols[separator_token]]
        return replace(self, source_prefix=prefix, pair_separator=[EOS_SYMBOL, *separator])

    def has_language_tokens(self) -> bool:
        """Whether the translation direction is passed to the model as language tokens."""
        return any([*self.source_languages.values(), *self.target_languages.values()])

    def get_generation_defaults(self, user_flags: Collection[str]) -> dict[str, Any]:
        """Returns the defaults of the flags not in `user_flags`. Setting max_len_a or max_len_b overrides both."""
        overridden_flags = set(user_flags)
        if overridden_flags & DEFAULT_MAX_LENGTH_OPTIONS.keys():
            overridden_flags.update(DEFAULT_MAX_LENGTH_OPTIONS)
        return {name: value for name, value in self.generation_defaults.items() if name not in overridden_flags}

    def to_state(self) -> dict[str, Any]:
        """Serializes the config. The keys are the format of checkpoints and frame.json, not the field names."""
        lengths = self.length_stats
        state: dict[str, Any] = {
            "before": self.source_prefix,
            "between": self.pair_separator,
            "after": self.source_suffix,
            "decoder_start": self.decoder_start,
            "forced": self.forced_prefix,
            "forbidden": self.suppressed_symbols,
            "source_languages": self.source_languages,
            "target_languages": self.target_languages,
            "directions": self.directions,
            "search": self.generation_defaults,
            "lengths": lengths and dict(zip(STORED_LENGTH_KEYS, lengths, strict=True)),
            "pooling": (self.pooling.mode, self.pooling.l2_normalize, self.pooling.window_size),
            "scores": self.score_scale,
        }
        optional_state = {
            "masked": self.masked_symbols,
            "added_letters": self.added_letters,
            "new_script_languages": self.new_script_languages,
            "truncate_dim": self.pooling.truncate_dim,
            "prompting": self.prompting and self.prompting.to_state(),
        }
        state.update({key: value for key, value in optional_state.items() if value})
        return copy.deepcopy(state)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> InferenceConfig:
        """Deserializes the result of `to_state`. Format 2 has no "directions", "pooling" or "scores"."""
        lengths = state["lengths"]
        return cls(
            source_prefix=state["before"],
            pair_separator=state["between"],
            source_suffix=state["after"],
            decoder_start=state["decoder_start"],
            forced_prefix=state["forced"],
            suppressed_symbols=state["forbidden"],
            masked_symbols=state.get("masked", []),
            source_languages=state["source_languages"],
            target_languages=state["target_languages"],
            directions=state.get("directions", []),
            generation_defaults=state["search"],
            length_stats=lengths and LengthStats(*(lengths[key] for key in STORED_LENGTH_KEYS)),
            pooling=PoolingConfig(*state.get("pooling", ()))._replace(truncate_dim=state.get("truncate_dim")),
            added_letters=state.get("added_letters", ""),
            new_script_languages=state.get("new_script_languages", []),
            score_scale=state.get("scores", (0.0, 1.0)),
            prompting=PromptConfig.from_state(state["prompting"]) if "prompting" in state else None,
        )
