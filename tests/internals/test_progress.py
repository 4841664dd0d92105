import torch
from torch import nn
from torch.utils.data import DataLoader

from reprostate.internals import progress


def test_an_iterator_tells_its_loader_and_how_many_batches_it_gave():
    loader, other = DataLoader(range(6), 2), DataLoader(range(6), 2)
    batches = iter(loader)
    next(batches), next(batches)
    assert (progress.batches_given(batches), progress.batches_given(iter([1]))) == (2, None)
    assert progress.iterates_over(batches, loader) and not progress.iterates_over(batches, other)


def test_forward_hooks_are_found_and_are_bookkeeping():
    module = nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    assert list(progress.forward_hooks(module).values()) == [[print], [repr]]
    assert set(vars(module)) - progress.MODULE_BOOKKEEPING == {"training"}


def test_a_scheduler_that_is_built_at_an_epoch_differs_only_in_its_bookkeeping():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    stepped = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    for _ in range(3):
        optimizer.step()
        stepped.step()
    built = torch.optim.lr_scheduler.StepLR(optimizer, 10, last_epoch=2)
    differing = {name for name, value in vars(stepped).items() if vars(built)[name] != value}
    assert differing and differing <= set(progress.SCHEDULER_BOOKKEEPING) <= set(vars(built))
