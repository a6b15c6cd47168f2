"""The sub-commands of ``veles-lite``. Each module in this folder is the command of its name."""
