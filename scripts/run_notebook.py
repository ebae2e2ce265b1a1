"""Execute a notebook in place, so that it shows today's outputs.

python scripts/run_notebook.py docs/training.ipynb
"""

import sys

import nbclient
import nbformat

if __name__ == "__main__":
    notebook = nbformat.read(sys.argv[1], 4)
    nbclient.NotebookClient(notebook, record_timing=False).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # libraries' warnings would name paths of this machine
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, sys.argv[1])
