"""Print docs/configuration.md, from the config's own definition.

python scripts/config_page.py > docs/configuration.md
"""

from dflash_jax.config.keys import described_keys

HEAD = """# Configuration

Settings come from a YAML file or recipe, then `key=value` words, then flags; the later one wins.

```
python -m dflash_jax.train qwen3-8b train.anchors=1024 --data chats.jsonl --out runs/qwen3-8b
```

The recipes are `best`, `adapt`, `quickstart`, `paper`, `qwen3-8b` and `qwen3.6-27b`. A YAML
file has one section for each prefix below, and up to 64 KiB. A data path in it is sought in the
working directory, then beside the file. Lists are written `1,9,17`, and `null` restores a derived
default. `train.steps` and `train.epochs` replace each other. A fixed key cannot change on resume.

| Key | Default | Fixed | Meaning |
|---|---|---|---|"""


def main() -> None:
    print(HEAD)
    for key, default, fixed, meaning in described_keys():
        print(f"| `{key}` | {default} | {'yes' if fixed else ''} | {meaning} |")


if __name__ == "__main__":
    main()
