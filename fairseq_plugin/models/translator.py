"""The fairseq base class of the Transformer and LSTM translators."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Optional, Self

import torch
import torch.nn.functional as F
from fairseq.tasks import FairseqTask
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from torch import Tensor, nn

from fairseq_plugin.checkpoint.files import read_checkpoint
from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.checkpoint.metadata import ModelMetadata
from fairseq_plugin.models.adapters import ModelOutput, NotesDecoder, NotesEncoder
from fairseq_plugin.models.base import NotesModel, read_task_vocabulary
from fairseq_plugin.models.config import (
    ModelOptions,
    SharingConfig,
    architecture_field,
    config_field,
    validate_embedding_sharing,
)
from fairseq_plugin.models.lengths import TrainingLengths
from fairseq_plugin.models.upstream_tasks import (
    build_task_inference_config,
    format_special_tokens,
    get_task_config,
    get_task_directions,
)
from fairseq_plugin.nn.config import ModelConfig
from fairseq_plugin.nn.families import NETWORK_CLASSES
from fairseq_plugin.nn.ops.loss import LossOutput
from fairseq_plugin.nn.ops.sampled_softmax import compute_inclusion_probs
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids
from fairseq_plugin.text.language_tokens import add_directions, get_language_symbols, resolve_language_codes
from fairseq_plugin.text.languages import Direction
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD, SPECIAL_SYMBOLS, SpecialTokenIds

MIN_NEW_SCRIPT_FRACTION = 0.05  # of the training targets' tokens. A rarer new letter is restored from <unk> instead


def build_symmetric_preset(**sizes: int) -> dict[str, int]:
    """Applies each of `sizes` to both sides: `layers=6` gives encoder_layers and decoder_layers."""
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


@dataclass
class TranslatorConfig(SharingConfig):
    max_source_positions: Optional[int] = architecture_field(
        "maximum source length in tokens", ModelConfig.max_positions
    )
    share_all_embeddings: Optional[bool] = architecture_field(
        "tie the source, target and output embeddings (default with a joint vocabulary)"
    )
    share_input_embeddings: Optional[bool] = architecture_field(
        "tie the source and target input embeddings, but not the output layer"
    )
    consistency: float = config_field(
        "weight of an R-Drop-style consistency loss between two dropout masks of each batch", 0.0
    )
    full_softmax: bool = config_field("train with the full softmax on a CPU, instead of a sampled softmax", False)


class NotesTranslator(NotesModel):
    encoder: NotesEncoder
    decoder: NotesDecoder

    def __init__(self, arch: str, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> None:
        super().__init__(arch, options, vocabularies, task)
        self.set_unregistered_modules(
            encoder=NotesEncoder(self.network.encoder, task.source_dictionary),
            decoder=NotesDecoder(self.network.decoder, task.target_dictionary),
        )
        self.consistency = options["consistency"]
        self.inclusion_probs = None
        if not options["full_softmax"] and vocabularies.target is not None:
            # The vocabulary also has the parent's counts, by which nearly all tokens of an imported model are frequent.
            counts = task.target_dictionary.count if self.lora else vocabularies.target.counts
            self.inclusion_probs = compute_inclusion_probs(counts)
        self.decoder.need_attn = bool(getattr(task.cfg, "load_alignments", False))
        self.directions: list[Direction] = task.directions if hasattr(task, "directions") else get_task_directions(task)
        if not self.directions and vocabularies.languages:
            source_language, target_language = vocabularies.languages
            self.directions = [(source_language, target_language)]
        task_config = get_task_config(task)
        train_subset = getattr(task_config, "train_subset", "train")
        self.training_lengths = TrainingLengths(getattr(task_config, "data", None), train_subset, self.directions)
        task_inference_config = build_task_inference_config(task, self.inference_config)
        self.task_adds_special_tokens = task_inference_config is not None
        if task_inference_config is None:
            self._set_inference_config(self.inference_config)
        else:
            self.inference_config = task_inference_config
        self.import_source: dict[str, Any] | None = None
        if options["init_from"]:
            parent_metadata = read_checkpoint(options["init_from"]).metadata
            if parent_metadata.vocabularies["target"]:  # the parent is a translator
                self._inherit_metadata(parent_metadata)
                if not self.task_adds_special_tokens:
                    self._init_new_language_embeddings(parent_metadata.inference_config)

    def _inherit_metadata(self, metadata: ModelMetadata) -> None:
        """Adopts a checkpoint's inference config and import source, if this model's vocabulary extends its own."""
        if self.task_adds_special_tokens:
            return
        if not "\n".join(self.vocabularies.source.symbols).startswith(metadata.vocabularies["source"]["symbols"]):
            if metadata.import_source:
                raise InputError(
                    "the data's vocabulary differs from the imported translator's; "
                    "prepare the data with --vocab-from that checkpoint"
                )
            return
        self.import_source = metadata.import_source
        self._set_inference_config(metadata.inference_config)

    def _set_inference_config(self, inference_config: InferenceConfig) -> None:
        """Stores `inference_config` with `self.directions` added, and builds the special token ids of each."""
        vocabularies = self.vocabularies
        inference_config = add_directions(inference_config, self.directions, vocabularies.source.tokenizer)
        if missing_symbols := set(get_language_symbols(inference_config)) - set(vocabularies.source.symbols):
            raise InputError(
                f"the vocabulary has no language token {min(missing_symbols)}; "
                "to add a language, prepare with --vocab-from and train with --init-from"
            )
        self.inference_config = inference_config
        default_special_ids = build_special_token_ids(inference_config, vocabularies)
        self.encoder.default_special_ids = self.decoder.default_special_ids = default_special_ids
        self.special_ids_by_direction = {
            direction: build_special_token_ids(
                inference_config, vocabularies, resolve_language_codes(inference_config, direction)
            )
            for direction in self.directions
        }

    @torch.no_grad()
    def _init_new_language_embeddings(self, parent_config: InferenceConfig) -> None:
        """Initializes each new language token with the mean embedding of the parent's language tokens."""
        vocabulary = self.vocabularies.source
        parent_symbols = get_language_symbols(parent_config)
        new_ids = [
            vocabulary.ids[symbol]
            for symbol in get_language_symbols(self.inference_config)
            if symbol not in parent_symbols and not vocabulary.counts[vocabulary.ids[symbol]]
        ]
        if not (new_ids and parent_symbols):
            return
        parent_ids = [vocabulary.ids[symbol] for symbol in parent_symbols]
        for module in (self.encoder.embed_tokens, self.decoder.embed_tokens, self.decoder.output):
            state = module.state_dict()  # in a frozen matrix, the new rows are a separate parameter
            state["weight"][new_ids] = state["weight"][parent_ids].mean(0)
            module.load_state_dict(state)

    def upgrade_state_dict_named(self, state_dict: dict[str, Any], name: str) -> None:
        super().upgrade_state_dict_named(state_dict, name)
        assert self.loaded_metadata is not None
        self._inherit_metadata(self.loaded_metadata)

    def build_metadata(self) -> ModelMetadata:
        length_stats = self.training_lengths.merge_lengths(self.inference_config.length_stats)
        inference_config = replace(self.inference_config, length_stats=length_stats)
        if self.import_source and self.vocabularies.target:
            imported_size = len(self.import_source["rows"][1])
            added_symbols = self.vocabularies.target.symbols[imported_size:]
            letters = (symbol for symbol in added_symbols if len(symbol) == 1 and symbol.lower() != symbol.upper())
            inference_config.added_letters = "".join(letters)
            inference_config.new_script_languages = self._list_new_script_languages(imported_size)
        return replace(super().build_metadata(), inference_config=inference_config, import_source=self.import_source)

    def _list_new_script_languages(self, imported_size: int) -> list[str]:
        """Returns the target languages, of this run or an earlier one, that depend on tokens from `imported_size` on.

        Pretraining taught the model to write such a script as <unk>, which then outscores any one of its characters.
        """
        languages = set(self.inference_config.new_script_languages)
        targets = {resolve_language_codes(self.inference_config, direction)[1] for direction in self.directions}
        counts = self.decoder.dictionary.count[len(SPECIAL_SYMBOLS) :]
        added_count = sum(self.decoder.dictionary.count[imported_size:])
        if len(targets) == 1 and added_count > MIN_NEW_SCRIPT_FRACTION * sum(counts):
            languages |= targets
        return sorted(languages)

    @classmethod
    def read_vocabularies(cls, task: FairseqTask) -> Vocabularies:
        source_language, target_language = next(iter(get_task_directions(task)), (None, None))
        return Vocabularies(
            read_task_vocabulary(task, task.source_dictionary, source_language),
            read_task_vocabulary(task, task.target_dictionary, target_language),
            languages=[source_language, target_language] if source_language and target_language else [],
        )

    @classmethod
    def resolve_options(cls, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> ModelOptions:
        """Resolves the embedding-sharing flags. By default, all embeddings that can be tied are."""
        assert vocabularies.target is not None
        validate_embedding_sharing(options)
        is_joint_vocabulary = vocabularies.source.symbols == vocabularies.target.symbols
        can_share_all = is_joint_vocabulary and options["encoder_embed_dim"] == options["decoder_embed_dim"]
        share_all = options["share_all_embeddings"]
        tie_output = options["share_decoder_input_output_embed"]
        if options["no_share_embeddings"]:
            share_all = tie_output = False
        elif share_all and not can_share_all and not options["init_from"]:
            raise InputError(
                "--share-all-embeddings requires a joint vocabulary, and equal --encoder-embed-dim and "
                f"--decoder-embed-dim (got {options['encoder_embed_dim']} and {options['decoder_embed_dim']})"
            )
        elif share_all is None and tie_output is None and not options["share_input_embeddings"]:
            # The embeddings of a BERT parent may be frozen, and were not trained on the target language.
            # multilingual_translation shares between languages only what its flags say.
            share_all = not (options["init_from"] or isinstance(task, MultilingualTranslationTask))
            tie_output = True
        return {
            **options,
            "share_input_embeddings": bool(options["share_input_embeddings"] and can_share_all),
            "share_all_embeddings": bool(share_all and can_share_all),
            "share_decoder_input_output_embed": bool(share_all or tie_output),
        }

    def build_network(self, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> nn.Module:
        assert vocabularies.target is not None
        return NETWORK_CLASSES[self.family](options, len(vocabularies.source), len(vocabularies.target))

    def create_direction_view(self, special_ids: SpecialTokenIds) -> Self:
        """Returns a shallow copy whose `encoder.forward` and `decoder.forward` translate in `special_ids`' direction.

        fairseq's generator calls those two methods, and cannot pass them a direction. This model is not modified.
        """
        view = copy.copy(self)
        for name in ("encoder", "decoder"):
            adapter = getattr(self, name)
            adapter_view = copy.copy(adapter)
            adapter_view.forward = partial(adapter.forward, row_special_ids=[special_ids])
            view.set_unregistered_modules(**{name: adapter_view})
        return view

    def max_positions(self) -> tuple[int, int]:
        return self.encoder.max_positions(), self.decoder.max_positions()

    def max_decoder_positions(self) -> int:
        return self.decoder.max_positions()

    def extract_features(
        self, src_tokens: Tensor, src_lengths: Tensor | None, prev_output_tokens: Tensor, **kwargs: Any
    ) -> ModelOutput:
        return self.decoder.extract_features(prev_output_tokens, self.encoder(src_tokens), **kwargs)

    def make_generation_fast_(self, *args: Any, need_attn: object = False, **kwargs: Any) -> None:
        super().make_generation_fast_(*args, **kwargs)
        self.decoder.need_attn = bool(need_attn)
        if self.task_adds_special_tokens and self.loaded_metadata:
            saved_layout = format_special_tokens(self.loaded_metadata.inference_config)
            if saved_layout != (layout := format_special_tokens(self.inference_config)):
                raise InputError(
                    f"the checkpoint was trained on {saved_layout}, but this command builds {layout}; repeat the "
                    "--task of training and its flags, such as --encoder-langtok, --decoder-langtok or --prepend-bos"
                )

    def add_special_tokens(
        self, source: Tensor, prev_output_tokens: Tensor, target: Tensor, directions: Sequence[Direction] = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the three tensors of a batch with special tokens added, as `Translator.compute_loss` takes them.

        `directions` has one entry for each row, or none for the model's default direction.
        """
        row_special_ids = [self.special_ids_by_direction[direction] for direction in directions]
        decoder_input = self.decoder.add_special_tokens(prev_output_tokens, row_special_ids)
        target = F.pad(target, (decoder_input.shape[1] - target.shape[1], 0), value=PAD)  # no loss on forced tokens
        return self.encoder.add_special_tokens(source, row_special_ids), decoder_input, target

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None,
        prev_output_tokens: Tensor,
        target: Tensor | None = None,
        label_smoothing: float = 0.0,
        directions: Sequence[Direction] = (),
        **kwargs: Any,
    ) -> ModelOutput | LossOutput:
        """Returns logits [B, T, V] or, with `target` [B, T], the fused loss.

        The loss is computed here because distributed data parallel only synchronizes the gradients of `forward`.
        `directions` has one entry for each row, or none for the model's default direction.
        """
        if target is not None:
            batch = self.add_special_tokens(src_tokens, prev_output_tokens, target, directions)
            return self.network.compute_loss(*batch, label_smoothing, self.consistency, self.inclusion_probs)
        if self.consistency and self.training:
            raise InputError(f"--consistency {self.consistency} requires --criterion notes_cross_entropy")
        row_special_ids = [self.special_ids_by_direction[direction] for direction in directions]
        encoder_out = self.encoder(src_tokens, row_special_ids=row_special_ids)
        return self.decoder(prev_output_tokens, encoder_out, row_special_ids=row_special_ids, **kwargs)
