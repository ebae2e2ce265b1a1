"""Print docs/configuration.md, from the config's own definition.

python scripts/config_page.py > docs/configuration.md
"""

import dataclasses
import json

from dflash_jax import settings

HEAD = """# Configuration

Settings come from a YAML file or recipe, then `key=value` words, then flags; the later one wins.

```
python -m dflash_jax.train qwen3-8b train.anchors=1024 --data chats.jsonl --out runs/qwen3-8b
```

The recipes are `quickstart`, `qwen3-8b` and `qwen3.6-27b`, in `configs/`. A YAML file has one
section for each prefix below and may be up to 64 KiB. A data path in it is sought in the working
directory, then beside the file. Lists are written `1,9,17`, and `null` restores a derived default.
`train.steps` and `train.epochs` replace each other. A key marked fixed cannot change on resume.

| Key | Default | Fixed | Meaning |
|---|---|---|---|"""


def main() -> None:
    print(HEAD)
    for key, field in settings.KEYS.items():
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        shown = (
            "" if default is None else "required" if default == "" else f"`{json.dumps(default)}`"
        )
        fixed = "yes" if field.metadata["fixed"] else ""
        print(f"| `{key}` | {shown} | {fixed} | {field.metadata['meaning']} |")


if __name__ == "__main__":
    main()
