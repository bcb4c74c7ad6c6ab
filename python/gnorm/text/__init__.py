"""Reports as tokens, sentences and findings."""

from gnorm._core import split_sentences
from gnorm.text.findings import FindingReader, load_findings
from gnorm.text.tokenizer import Tokenizer

__all__ = ["FindingReader", "Tokenizer", "load_findings", "split_sentences"]
