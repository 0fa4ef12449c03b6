from jdimred.cli import main

main()
