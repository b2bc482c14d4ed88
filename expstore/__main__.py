from expstore.cli import main

main()
