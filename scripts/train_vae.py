"""Takes the place of EasyAnimate's script of this name, so that its launch lines need no edit."""

import sys

from surestep.cli.app import main

if __name__ == "__main__":
    sys.argv.insert(1, "train-vae")
    main()
