from haltwise.cli.main import main

main()
