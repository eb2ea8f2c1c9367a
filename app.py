"""`python app.py [flags]` is `specgui serve [flags]`."""

import sys

from specgui.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
