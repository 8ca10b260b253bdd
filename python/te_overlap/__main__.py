"""`python -m te_overlap` is the `te-overlap` command."""

from te_overlap._command import main

main()
