from execproof.cli import main

main()
