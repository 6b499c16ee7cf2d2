"""Detokenizing, written plainly: each token's bytes go through Python's incremental UTF-8 decoder."""

import codecs
import json
import re

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}


class Detokenizer:
    """Takes a `tokenizers.Tokenizer` whose decoder is byte-level, SentencePiece's or WordPiece's."""

    def __init__(self, tokenizer, skip_special_tokens, context=()):
        self.tokenizer = tokenizer
        self.decoder = json.loads(tokenizer.decoder.__getstate__())
        added = tokenizer.get_added_tokens_decoder()
        self.added = {index: token.content for index, token in added.items()}
        self.skipped = {index for index, token in added.items() if token.special and skip_special_tokens}
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.is_first = True
        for token_id in context:
            self.push(token_id)

    def push(self, token_id):
        token = self.added.get(token_id) or self.tokenizer.id_to_token(token_id)
        if token is None or token_id in self.skipped:
            return ""
        data, self.is_first = self._bytes(token), False
        text = self.utf8.decode(data)
        is_surrogate = b"\xed\xa0" <= self.utf8.getstate()[0] < b"\xee"  # Python waits for more, though none can help
        return text + self.finish() if is_surrogate else text

    def finish(self):
        return self.utf8.decode(b"", final=True)

    def _bytes(self, token):
        steps = [step["type"] for step in self.decoder.get("decoders", [self.decoder])]
        if steps == ["ByteLevel"]:
            return bytes(map(_BYTE_OF.get, token)) if set(token) <= _BYTE_OF.keys() else token.encode()
        if steps == ["Metaspace"]:
            return token.replace("▁", "" if self.is_first else " ").encode()
        if steps == ["WordPiece"]:
            return self.tokenizer.decoder.decode([token] if self.is_first else ["", token]).encode()
        byte = re.fullmatch("<0x(..)>", token)
        data = bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
        return data.removeprefix(b" ") if self.is_first and "Strip" in steps else data
