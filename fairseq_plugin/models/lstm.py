"""The fairseq model of the LSTM encoder-decoder."""

from dataclasses import dataclass
from typing import Optional

from fairseq_plugin.models.config import DecoderConfig, EncoderConfig, architecture_field
from fairseq_plugin.models.translator import NotesTranslator, TranslatorConfig, build_symmetric_preset


@dataclass
class NotesLstmConfig(TranslatorConfig, DecoderConfig, EncoderConfig):
    encoder_hidden_size: Optional[int] = architecture_field("encoder hidden size, summed over both directions")
    decoder_hidden_size: Optional[int] = architecture_field("decoder hidden size")
    decoder_attention: Optional[int] = architecture_field(
        "1 attends to the source; 0 uses only a fixed-size encoding of it", 1
    )


class NotesLstmModel(NotesTranslator):
    family = "lstm_translator"
    config_class = NotesLstmConfig
    presets = {"notes_lstm": build_symmetric_preset(layers=1, embed_dim=128, hidden_size=256)}


NotesLstmModel.register_architectures("notes_lstm_family")
