"""Writes the config and the tokenizer of a GGUF file into a folder, in Hugging Face's format.

Usage: python extract_gguf_config.py FILE FOLDER

vLLM's interpreter runs this script, so it imports nothing of Headrace.
"""

import sys
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

if __name__ == "__main__":
    model = Path(sys.argv[1])
    for part in (AutoConfig, AutoTokenizer):
        loaded = part.from_pretrained(model.parent, gguf_file=model.name, local_files_only=True)
        loaded.save_pretrained(sys.argv[2])
