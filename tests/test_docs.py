import re
import runpy
from pathlib import Path

from dflash_jax.config.keys import KEYS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_configuration_page_is_current(capsys):
    runpy.run_path(str(ROOT / "scripts" / "config_page.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "configuration.md").read_text()


def test_the_docs_name_only_keys_and_files_that_exist():
    for page in PAGES:
        text = page.read_text()
        keys = re.findall(r"`((?:target|data|drafter|loss|optim|train|wandb)\.\w+)[`=]", text)
        assert set(keys) - {"train.log"} <= set(KEYS), page
        for link in re.findall(r"\]\((?!http)([\w./-]+)", text):
            assert (page.parent / link).exists(), (page, link)
        for script in re.findall(r"scripts/\w+\.(?:py|sh)", text):
            assert (ROOT / script).exists(), (page, script)
