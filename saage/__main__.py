from saage.cli import main

main()
