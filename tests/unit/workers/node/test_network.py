from tidegate.workers.node.network import free_port


def test_a_port_that_is_not_bound_yet_is_not_handed_out_again():
    assert len({free_port() for _ in range(1000)}) == 1000
