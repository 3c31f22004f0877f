"""What GPU plugins share. They import it through `gingham.plugin.gpu`.

| Part                          | Job                                                              |
|-------------------------------|------------------------------------------------------------------|
| `traits`, `costs`, `tiling`   | What a GPU can do, what that costs, and the tiles that follow    |
| `passes`                      | What it claims of the compiler, and launches that are shared     |
| `templates`, `micro_kernels`  | Each kernel description, written in the kernel IR                |
| `render`                      | From the IR to a driver's language                               |
| `dispatch`                    | From one launch, through the last two, to source and arguments   |
| `runtime`                     | Memory, builds and replay                                        |
"""
