"""`python -m canter` is the `canter` command."""

from canter.cli import main

if __name__ == "__main__":
    main()
