"""What the policy practises: which cases it is given, and which answers it is made to try."""
